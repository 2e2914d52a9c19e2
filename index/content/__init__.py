"""Checks on the payloads of records whose CRCs are good."""
