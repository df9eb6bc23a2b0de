"""`ptekit profile`: where a program's time goes."""
