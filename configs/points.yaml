# The rows of your own table: add --data.path FILE.
task: points
name: points
model:
  vocabulary_size: 5
  stop_early: true
