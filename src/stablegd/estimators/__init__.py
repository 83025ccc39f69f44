"""The scikit-learn estimators: encoding, folds, the predictor, and the model file."""
