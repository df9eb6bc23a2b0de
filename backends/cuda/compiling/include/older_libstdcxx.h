// Defines what g++ 9 to 12 would take from a libstdc++ newer than the one that ExecuTorch's libraries need.
#pragma once

#include <new>
#include <sstream>

#ifdef PTEKIT_DEFINE_NEWER_FUNCTIONS
void std::__throw_bad_array_new_length() { throw std::bad_array_new_length(); }
template std::stringstream::basic_stringstream();
template std::ostringstream::basic_ostringstream();
template std::string std::stringbuf::str() &&;
#endif
