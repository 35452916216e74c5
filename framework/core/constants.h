/* Packed weights on one device, shared by a net's plans and clones. Steps reach them through ci_constant. */
#pragma once

#include "core/step.h"

CI_C_BEGIN

typedef struct ci_constants ci_constants;

cinfer_status ci_constants_create(ci_constants **constants);
ci_constants *ci_constants_retain(ci_constants *constants);
void ci_constants_release(ci_constants *constants);
size_t ci_constants_bytes(ci_constants *constants);

/* Gives back all that the step holds. A constant that no step holds is freed. */
void ci_constants_drop(ci_step *step);

CI_C_END
