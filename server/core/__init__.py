"""What a simulated and a real server share: library, trainer and the ServerApp."""
