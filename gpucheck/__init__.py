"""`nox -s gpu`: check a new host on random weights of the real sizes."""
