"""What is done with a posterior: reporting, exporting, checking and criticising it."""
