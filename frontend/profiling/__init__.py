"""`ptekit profile`, which shows where a program's time goes."""
