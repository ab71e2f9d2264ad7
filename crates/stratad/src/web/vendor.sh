#!/bin/sh
# Copies the libraries of package.json into page/vendor, so that building the daemon needs no npm.
set -eu
cd "$(dirname "$0")"
npm install --silent

cp node_modules/idb/build/index.js page/vendor/idb.js
cp node_modules/markdown-it/dist/browser/markdown-it.esm.min.mjs page/vendor/markdown-it.js
{ cat node_modules/temml/dist/temml.min.js && printf '\nexport default temml;\n'; } >page/vendor/temml.js
# The font is only for script capitals, which the system's fonts have too.
sed '/^@font-face/,/^}/d' node_modules/temml/dist/Temml-Local.css >page/vendor/temml.css
for library in idb markdown-it temml; do
    printf '%s\n\n' "$library" && cat node_modules/$library/LICENSE && echo
done >page/vendor/LICENSES
