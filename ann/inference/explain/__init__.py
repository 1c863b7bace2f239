"""Explanations: the contribution of each input column to a prediction, and to the error."""
