"""Write a distributed PyTorch test once and run it on every rank."""
