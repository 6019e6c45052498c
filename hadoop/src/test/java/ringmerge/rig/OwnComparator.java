package ringmerge.rig;

import org.apache.hadoop.io.Text;

/** Costs what Text's comparator does, but the plugin cannot know its order. */
public final class OwnComparator extends Text.Comparator {}
