"""What the tasks share that put a head on a text model: classification, question answering and ranking."""
