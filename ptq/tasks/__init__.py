"""What goes into a model, and what counts as the same answer. Each kind of model has a `Task`, in a file of its own."""
