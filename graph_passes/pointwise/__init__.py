"""Gathers connected elementwise ops into groups, and says what each group computes."""
