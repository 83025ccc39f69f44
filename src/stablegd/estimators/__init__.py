"""scikit-learn estimators, their intervals and suspect rows, and the model file."""
