#include "transport/messenger.hpp"
