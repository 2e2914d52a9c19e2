"""What `check` finds: each reason why a source is not whole, or not fit for a stock reader."""
