"""What a simulated and a real site share: store, ledger, policy and the ClientApp."""
