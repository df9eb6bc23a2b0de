"""What the tasks on photos share: image processors, input sizes, the one method, and pictures."""
