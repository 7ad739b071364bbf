"""The labeled dataset and its subject-grouped train, test and cross-validation splits."""
