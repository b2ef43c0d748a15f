"""One module per command, which reads input, calls the domain packages and publishes output."""
