"""`A2AAgent`, and what it shares with the A2A door. Only `parts` and `remote` import the SDK."""
