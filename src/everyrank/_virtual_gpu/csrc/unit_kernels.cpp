// Most of a build goes into reading torch's headers, so files that read the same ones are compiled as one.
#include "kernels.cpp"
#include "clients.cpp"
#include "hollow.cpp"
