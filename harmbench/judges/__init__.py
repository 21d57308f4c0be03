"""The judge interface, the yes/no classifier, and the clip that precedes grading."""
