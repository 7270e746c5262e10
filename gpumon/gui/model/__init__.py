"""One run as the window holds it: its state, its selection and its trials."""
