version: 1
double: file
double.row: debug
linear:
  prompt: numpy
