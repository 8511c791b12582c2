"""The way from the ServerApp to real sites. All imports of Flower's deployment internals are in here."""
