"""The route for small batches: one launch forward, and two backward."""
