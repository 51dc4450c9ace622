"""`chainrax audit`: plain `python` runs the program, and loads `inside` first."""
