"""What sites and the server share: the protocol, credentials and the study file."""
