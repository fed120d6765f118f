"""One file of exercises for each lesson, found by its `LESSON = "NN"` line. They hold the answers."""
