#pragma once
#include "wgmma.cuh"
