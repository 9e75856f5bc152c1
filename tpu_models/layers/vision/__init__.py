"""What vision towers share."""
