"""What fits and distributions show when printed. Each builds a `Printout`, which is set as text or as HTML."""
