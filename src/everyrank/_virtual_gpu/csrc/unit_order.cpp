// See unit_kernels.cpp.
#include "order_site.cpp"
#include "order.cpp"
#include "order_graph.cpp"
#include "order_launch.cpp"
#include "order_pinned.cpp"
#include "order_unwritten.cpp"
