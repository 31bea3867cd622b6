"""Sets a rank up, and checks it before it trains."""
