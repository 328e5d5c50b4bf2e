#include "cli/run.hpp"

int main(int argc, char** argv) { return weightcast::cli::run(argc, argv); }
