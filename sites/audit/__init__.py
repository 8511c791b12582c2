"""The checks of `dpvger audit`, which `suite` lists."""
