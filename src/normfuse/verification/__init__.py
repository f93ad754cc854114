"""`verify`: compares a fused call with eager's, and finds what a difference goes with."""
