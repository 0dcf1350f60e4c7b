// fanfold moves tokens between the ranks of a Mixture-of-Experts layer.
#pragma once

#include "fanfold/errors.hpp"
#include "fanfold/group.hpp"
#include "fanfold/shared_memory.hpp"
