"""The only code that knows about devices and processes."""
