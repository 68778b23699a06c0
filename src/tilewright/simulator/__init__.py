"""Runs IR with NumPy. On tile programs it defines the language; on thread programs it tests the back end."""
