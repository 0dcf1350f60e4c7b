// What the C interface's handles point to.
#pragma once

#include "fanfold/fanfold.h"
#include "fanfold/group.hpp"

struct fanfold_group : fanfold::Group {};
struct fanfold_plan : fanfold::Plan {};
