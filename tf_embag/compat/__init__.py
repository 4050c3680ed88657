"""Code that only opens the files of earlier releases."""
