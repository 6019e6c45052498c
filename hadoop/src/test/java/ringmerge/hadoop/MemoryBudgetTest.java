package ringmerge.hadoop;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static ringmerge.hadoop.MemoryBudget.MIB;
import static ringmerge.hadoop.TaskKind.MAP;
import static ringmerge.hadoop.TaskKind.REDUCE;

import java.io.IOException;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.mapred.JobConf;
import org.junit.jupiter.api.Test;

class MemoryBudgetTest {
  private final JobConf conf = new JobConf();
  private TaskKind kind = REDUCE;

  private long budgetMib(long container, long heap, long virtual) throws DelegateException {
    return MemoryBudget.inContainer(conf, kind, container * MIB, heap * MIB, virtual * MIB).bytes
        / MIB;
  }

  @Test
  void takesWhatTheHeapLeaves() throws DelegateException {
    assertEquals(50, budgetMib(1024, 820, 1500));
    assertEquals(631, budgetMib(1024, 256, 1000));
    assertEquals(2911, budgetMib(4096, 1024, 3000));
    assertThrows(DelegateException.class, () -> budgetMib(1024, 900, 1500));
  }

  @Test
  void leavesRoomForManyMaps() throws DelegateException {
    conf.setNumMapTasks(204_800);
    assertEquals(532, budgetMib(1024, 256, 1000));
  }

  @Test
  void staysUnderTheVirtualLimitWhereThatIsEnforced() throws DelegateException {
    assertEquals(158, budgetMib(1024, 256, 1800));
    assertThrows(DelegateException.class, () -> budgetMib(1024, 256, 2100));
    assertEquals(631, budgetMib(1024, 256, 2200));
    conf.setBoolean("yarn.nodemanager.vmem-check-enabled", false);
    assertEquals(631, budgetMib(1024, 256, 2100));
  }

  @Test
  void streamingTakesOnlyWhatTheStockShuffleWouldFillInTheHeap() throws DelegateException {
    conf.set("stream.reduce.streamprocessor", "cat");
    assertEquals(241, budgetMib(1024, 820, 1500));
    assertEquals(53, budgetMib(4096, 256, 1000));
    conf.setFloat("mapreduce.reduce.shuffle.input.buffer.percent", 0.1f);
    assertEquals(49, budgetMib(1024, 820, 1500));
  }

  @Test
  void mapTakesWhatItsOwnContainerLeavesUpToWhatItCanUse() throws DelegateException {
    kind = MAP;
    conf.setNumMapTasks(204_800);
    assertEquals(50, budgetMib(1024, 820, 1500));
    assertEquals(256, budgetMib(4096, 1024, 3000));
    conf.setInt("mapreduce.task.io.sort.mb", 500);
    assertEquals(500, budgetMib(4096, 1024, 3000));
    conf.setInt("mapreduce.task.io.sort.mb", 100);
    conf.set("stream.map.streamprocessor", "cat");
    assertEquals(68, budgetMib(1024, 820, 1500));
    conf.setInt("mapreduce.reduce.memory.mb", 4096);
    conf.setInt("mapreduce.map.memory.mb", 2048);
    assertEquals(2048, Container.memoryMb(conf, MAP, new Configuration(false)));
  }

  @Test
  void givesWayWhenTheTaskNearsEitherLimit() throws DelegateException {
    MemoryBudget budget =
        MemoryBudget.inContainer(conf, REDUCE, 1024 * MIB, 256 * MIB, 1000 * MIB);
    budget.checkSpare(1000 * MIB, 2100 * MIB);
    assertThrows(DelegateException.class, () -> budget.checkSpare(1020 * MIB, 2100 * MIB));
    assertThrows(DelegateException.class, () -> budget.checkSpare(1000 * MIB, 2150 * MIB));
  }

  @Test
  void childProcessesCountOnceTheyHaveSettled() throws IOException {
    // The shell holds 100 MB, says so, and waits for its input.
    Process child = new ProcessBuilder("bash", "-c",
        "printf -v held %100000000s; echo; read -r").start();
    try {
      assertEquals('\n', child.getInputStream().read());
      ProcessTree processes = new ProcessTree();
      processes.findDescendants();
      long alone = processes.measure().residentBytes;
      processes.findDescendants();
      assertTrue(processes.measure().residentBytes - alone > 50 * MIB);
    } finally {
      child.destroy();
    }
  }

  @Test
  void containerIsWhatYarnGrants() {
    Configuration node = new Configuration(false);
    conf.set("mapreduce.reduce.java.opts", "-Xmx256m");
    assertEquals(1024, Container.memoryMb(conf, REDUCE, node));
    node.setInt("yarn.scheduler.minimum-allocation-mb", 128);
    assertEquals(320, Container.memoryMb(conf, REDUCE, node));
    conf.setInt("mapreduce.reduce.memory.mb", 4096);
    assertEquals(4096, Container.memoryMb(conf, REDUCE, node));
    conf.set("mapreduce.reduce.resource.memory-mb", "2000");
    assertEquals(2000, Container.memoryMb(conf, REDUCE, node));
    conf.unset("mapreduce.reduce.resource.memory-mb");
    conf.set("mapreduce.reduce.resource.memory", "3Gi");
    assertEquals(3072, Container.memoryMb(conf, REDUCE, node));
    conf.setBoolean("mapreduce.task.uberized", true);
    assertEquals(1536, Container.memoryMb(conf, REDUCE, node));
    conf.set("yarn.app.mapreduce.am.resource.memory", "2Gi");
    assertEquals(2048, Container.memoryMb(conf, REDUCE, node));
  }
}
