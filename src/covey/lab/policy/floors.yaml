# One site each. A scale repeats its floor for every site.
#   #  wall          .  floor         p  parking bay      D  door, opened with a token
#   < > ^ v  one way: never entered or left against the arrow
#   R  reception desk    C  centrifuge    L  aliquoter    A  analyser
#   B  containment analyser               Q  QC bench
#   S  shelf             P  packing station, on a floor whose domain_id is warehouse
# A station is worked from the cells beside it. Cells in no zone are the CORRIDOR.

# Six rooms, for a handful of agents.
clinic:
  rows:
    - "##ppppp###ppppp###ppppp##"
    - "#p.....p#p.....p#p.....p#"
    - "#p.R...p#p.C.C.p#p.L...p#"
    - "#p.....p#p.....p#p.....p#"
    - "##v###^###v###^###v###^##"
    - "##<<<<<<<<<<<<<<<<<<<<<##"
    - "##>>>>>>>>>>>>>>>>>>>>>##"
    - "##v###^###v###^###D###^##"
    - "#p.....p#p.....p#p.....p#"
    - "#p.Q...p#p.A.A.p#p.B...p#"
    - "#p.....p#p.....p#p.....p#"
    - "##ppppp###ppppp###ppppp##"
  zones:
    RECEPTION: {rows: [0, 4], columns: [1, 7]}
    CENTRIFUGE_BAY: {rows: [0, 4], columns: [9, 15]}
    ALIQUOTING: {rows: [0, 4], columns: [17, 23]}
    QC: {rows: [7, 11], columns: [1, 7]}
    ANALYSER_HALL_A: {rows: [7, 11], columns: [9, 15]}
    BIOHAZARD: {rows: [7, 11], columns: [17, 23], restricted: true}

# Fourteen rooms on one corridor of two one-way lanes.
hospital:
  rows:
    - "##ppppp###ppppp###ppppp###ppppp###ppppp###ppppp###ppppp##"
    - "#p.....p#p.....p#p.....p#p.....p#p.....p#p.....p#p.....p#"
    - "#p.....p#p.R...p#p.....p#p.....p#p.....p#p.C.C.p#p.....p#"
    - "#p.....p#p.....p#p.....p#p.....p#p.....p#p.....p#p.....p#"
    - "#p.....p#p...R.p#p.....p#p.....p#p.....p#p.C.C.p#p.....p#"
    - "#p.....p#p.....p#p.....p#p.....p#p.....p#p.....p#p.....p#"
    - "##v###^###v###^###v###^###v###^###v###^###v###^###v###^##"
    - "##<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<<##"
    - "##>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>>##"
    - "##v###^###v###^###v###^###v###^###v###^###D###^##########"
    - "#p.....p#p.....p#p.....p#p.....p#p.....p#p.....p#p.....p#"
    - "#p.....p#p.A.A.p#p...Q.p#p...L.p#p.A.A.p#p...B.p#p.....p#"
    - "#p.....p#p.....p#p.....p#p.....p#p.....p#p.............p#"
    - "#p.....p#p.A.A.p#p.Q...p#p.L...p#p.A.A.p#p.B...p#p.....p#"
    - "#p.....p#p.....p#p.....p#p.....p#p.....p#p.....p#p.....p#"
    - "##ppppp###ppppp###ppppp###ppppp###ppppp###ppppp###ppppp##"
  zones:
    DOCK: {rows: [0, 6], columns: [1, 7]}
    RECEPTION: {rows: [0, 6], columns: [9, 15]}
    ACCESSIONING: {rows: [0, 6], columns: [17, 23]}
    SORTING: {rows: [0, 6], columns: [25, 31]}
    PRE_ANALYTICS: {rows: [0, 6], columns: [33, 39]}
    CENTRIFUGE_BAY: {rows: [0, 6], columns: [41, 47]}
    FRIDGE: {rows: [0, 6], columns: [49, 55]}
    FREEZER: {rows: [9, 15], columns: [1, 7]}
    ANALYSER_HALL_A: {rows: [9, 15], columns: [9, 15]}
    QC: {rows: [9, 15], columns: [17, 23]}
    ALIQUOTING: {rows: [9, 15], columns: [25, 31]}
    ANALYSER_HALL_B: {rows: [9, 15], columns: [33, 39]}
    BIOHAZARD: {rows: [9, 15], columns: [41, 47], restricted: true}
    WASTE: {rows: [9, 15], columns: [48, 55], restricted: true}

# Eight shelves and two packing stations.
stockroom:
  domain_id: warehouse
  rows:
    - "#pppppppppppppppppppppp#"
    - "p......................p"
    - "p......................p"
    - "p..#S####S#..#S####S#..p"
    - "p......................p"
    - "p......................p"
    - "p..#S####S#..#S####S#..p"
    - "p......................p"
    - "p......................p"
    - "p......................p"
    - "p.....P..........P.....p"
    - "p......................p"
    - "#pppppppppppppppppppppp#"
  zones:
    AISLES_A: {rows: [0, 8], columns: [0, 11]}
    AISLES_B: {rows: [0, 8], columns: [12, 23]}
    PACKING_A: {rows: [9, 12], columns: [0, 11]}
    PACKING_B: {rows: [9, 12], columns: [12, 23]}

# 32 shelves and eight packing stations.
depot:
  domain_id: warehouse
  rows:
    - "#pppppppppppppppppppppppppppppppppppppppppp#"
    - "p..........................................p"
    - "p..........................................p"
    - "p..#S####S#..#S####S#..#S####S#..#S####S#..p"
    - "p..........................................p"
    - "p..........................................p"
    - "p..#S####S#..#S####S#..#S####S#..#S####S#..p"
    - "p..........................................p"
    - "p..........................................p"
    - "p..#S####S#..#S####S#..#S####S#..#S####S#..p"
    - "p..........................................p"
    - "p..........................................p"
    - "p..#S####S#..#S####S#..#S####S#..#S####S#..p"
    - "p..........................................p"
    - "p..........................................p"
    - "p..........................................p"
    - "p..P....P.....P....P....P....P.....P....P..p"
    - "p..........................................p"
    - "#pppppppppppppppppppppppppppppppppppppppppp#"
  zones:
    AISLES_A: {rows: [0, 14], columns: [0, 10]}
    AISLES_B: {rows: [0, 14], columns: [11, 21]}
    AISLES_C: {rows: [0, 14], columns: [22, 32]}
    AISLES_D: {rows: [0, 14], columns: [33, 43]}
    PACKING_A: {rows: [15, 18], columns: [0, 10]}
    PACKING_B: {rows: [15, 18], columns: [11, 21]}
    PACKING_C: {rows: [15, 18], columns: [22, 32]}
    PACKING_D: {rows: [15, 18], columns: [33, 43]}
