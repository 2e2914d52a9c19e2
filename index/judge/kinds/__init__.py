"""What a lost record of each set becomes, and when that means a refusal."""
