/* Keeps outputs from replacing inputs. Whatever would is wrong usage, and ends the command. */
#pragma once

#include "arguments.h"

/* Checks the outputs against each other, the model's files and the inputs on the command line. */
void guard_outputs(const arguments *args);
/* For a path that comes later, on standard input. */
void guard_input(const char *path);
/* Call it before each drawing: one must not replace an image that standard input may yet name. */
void guard_drawing(const char *path);
/* Likewise before each of --save's pictures, which replace only cinfer's own. */
void guard_picture(const char *path);
