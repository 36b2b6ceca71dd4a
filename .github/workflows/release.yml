# Runs the tests, then builds the images, the chart and the wheel. The first two go to ghcr.io/OWNER/REPOSITORY, and the
# last two to a draft release.
name: Release
on:
  push: {tags: ["v*"]}
permissions: {contents: read}
jobs:
  test:
    uses: ./.github/workflows/test.yml
  release:
    needs: test
    permissions: {contents: write, packages: write}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Make room for the CUDA image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: ./.github/actions/install
      - name: Check that the tag is the version
        run: |
          version="$(.venv/bin/hatchling version)"
          test "$GITHUB_REF_NAME" = "v$version" || { echo "The tag must be v$version, as in pyproject.toml."; exit 1; }
          echo "VERSION=$version" >> "$GITHUB_ENV"
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
      - name: Build
        run: |
          .venv/bin/hatchling build --target wheel --directory dist
          make images ENGINE=docker
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          make push ENGINE=docker
          helm pull "oci://$REGISTRY/charts/specfleet" --version "$VERSION" --destination dist
          gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --draft --verify-tag --generate-notes
