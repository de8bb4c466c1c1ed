spillway_add_layer(spillway_deploy spillway_runtime yaml-cpp PkgConfig::microhttpd PkgConfig::prometheus)
target_compile_definitions(spillway_deploy PUBLIC SPILLWAY_VERSION="${PROJECT_VERSION}")

# The page's three files become one string in the library.
foreach(kind css js html)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/page.${kind})
  file(READ page/page.${kind} page_${kind})
endforeach()
string(CONFIGURE "${page_html}" page @ONLY)
file(CONFIGURE OUTPUT page_text.inc CONTENT "R\"page(@page@)page\"" @ONLY)
target_include_directories(spillway_deploy PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
