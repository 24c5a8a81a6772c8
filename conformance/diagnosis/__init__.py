"""What a port probably did, worked out from evidence. Without clear evidence: None."""
