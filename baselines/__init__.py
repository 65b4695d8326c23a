"""What the methods are compared with, one file each."""
