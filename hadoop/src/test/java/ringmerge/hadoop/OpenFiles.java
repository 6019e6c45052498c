package ringmerge.hadoop;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;

/** Scratch files have no names, so they are found among the descriptors of this process. */
final class OpenFiles {
  private OpenFiles() {}

  /** What each nameless file under {@code dir} holds. */
  static List<String> contentsUnder(Path dir) throws IOException {
    List<String> contents = new ArrayList<>();
    try (Stream<Path> descriptors = Files.list(Path.of("/proc/self/fd"))) {
      for (Path descriptor : descriptors.toList()) {
        try {
          Path file = Files.readSymbolicLink(descriptor);
          if (file.startsWith(dir) && file.toString().endsWith("(deleted)")) {
            contents.add(Files.readString(descriptor, ISO_8859_1));
          }
        } catch (NoSuchFileException closedMeanwhile) {
          continue;
        }
      }
    }
    return contents;
  }
}
