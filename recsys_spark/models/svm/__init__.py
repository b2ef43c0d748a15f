"""The SVM click model: its terms, random features and hyperplane."""
