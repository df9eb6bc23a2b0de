// Defines what g++ 9 to 12 would take from a libstdc++ newer than the one that ExecuTorch's libraries need.
#pragma once

#include <new>
#include <sstream>

// GCC 12 gave this function a new version. The old one is still there.
__asm__(
    ".symver _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE,"
    "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE@GLIBCXX_3.4.11");

#ifdef PTEKIT_DEFINE_NEWER_FUNCTIONS
void std::__throw_bad_array_new_length() { throw std::bad_array_new_length(); }
template std::stringstream::basic_stringstream();
template std::ostringstream::basic_ostringstream();
template std::string std::stringbuf::str() &&;
#endif
